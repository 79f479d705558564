import jax
import numpy as np


def steer(llm, truths, accepts):
    """Records each draft, then swaps it for one of which exactly `next(accepts)` tokens are right.

    Random weights agree with the target only by chance, and would leave acceptance untested.
    """
    runner, launch, seen = llm.engine.runner, llm.engine.runner.launch, []

    def steered(plan):
        outputs = launch(plan)
        tokens, position = map(np.array, runner.state.seats)
        for request in (span.request for span in plan.spans if span.emits):
            truth, length = truths[tuple(request.tokens[: request.prompt_len])], position[request.seat] + 1
            drafts = tokens[request.seat, 1:]
            if tokens[request.seat, 0] >= 0 and length + len(drafts) <= len(truth):
                seen.append((truth[:length], drafts.tolist()))
                drafts[:] = truth[length : length + len(drafts)]
                drafts[next(accepts) :][:1] ^= 1
        seats = runner.state.seats._replace(tokens=jax.device_put(tokens, runner.device))
        runner.state = runner.state._replace(seats=seats)
        return outputs

    runner.launch = steered
    return seen
