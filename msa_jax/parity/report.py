"""The result of a parity run, as data, JSON and text."""

import dataclasses
import json
import math
from typing import Any


@dataclasses.dataclass(frozen=True)
class Check:
    """One part of the model, held against Transformers.

    For values, `error` is the worst token's relative error. For `blocks` and `experts`, it is the widest score gap
    between choices that differ. Either way, above `limit` it is a fault.
    """

    layer: int | None
    part: str
    error: float
    limit: float
    faults: int  # How many rows are above the limit.
    token: int | None  # The first token that is above the limit or, failing that, has a near tie.
    agreement: float | None = None  # For choices: the share of rows in which the sets are equal.
    near_ties: int | None = None  # For choices: the rows that differ within the limit.

    @property
    def place(self) -> str:
        return f"{'' if self.layer is None else f'layer {self.layer}, '}{self.part}, token {self.token}"


@dataclasses.dataclass(frozen=True)
class Report:
    """`checks` are in the order of the forward pass, and they alone decide `passed`."""

    dtype: str
    backend: str
    num_tokens: int
    transformers_version: str
    checks: tuple[Check, ...]
    max_logit_difference: float  # With each side making its own choices, as is the next.
    top_token_agreement: float
    fp8_overlap: dict[int, float]  # By layer: the share of the unquantized selection that the FP8 indexer keeps.
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return self.first_fault is None

    @property
    def first_fault(self) -> Check | None:
        return next((check for check in self.checks if check.faults), None)

    @property
    def first_near_tie(self) -> Check | None:
        return next((check for check in self.checks if check.near_ties and not check.faults), None)

    def to_json(self) -> str:
        """Strict JSON, in which an infinite error is null."""
        firsts = {"first_fault": self.first_fault, "first_near_tie": self.first_near_tie}
        content = {
            "passed": self.passed,
            **{name: check and dataclasses.asdict(check, dict_factory=_finite) for name, check in firsts.items()},
            **dataclasses.asdict(self, dict_factory=_finite),
        }
        return json.dumps(content, indent=2, allow_nan=False)

    def __str__(self) -> str:
        lines = [
            f"{self.num_tokens} tokens in {self.dtype}, back end {self.backend}, "
            f"against Transformers {self.transformers_version}",
            "",
            f"layer  {'part':<15}  {'error':>7}  {'limit':>7}",
        ]
        for check in self.checks:
            line = f"{'' if check.layer is None else check.layer:>5}  {check.part:<15}"
            line += f"  {check.error:7.1e}  {check.limit:7.1e}"
            if check.agreement is not None:
                line += f"  {check.agreement:.2%} equal, {check.near_ties} near ties"
            lines.append(line + (f"  FAULT in {check.faults} rows" if check.faults else ""))
        lines += [
            "",
            f"Each side making its own choices: logits differ by at most {self.max_logit_difference:.1e}, "
            f"and {self.top_token_agreement:.2%} of top tokens are equal.",
        ]
        if self.fp8_overlap:
            shares = ", ".join(f"{share:.2%} in layer {layer}" for layer, share in self.fp8_overlap.items())
            lines.append(f"The FP8 indexer keeps of the {self.dtype} selection: {shares}.")
        if self.first_near_tie:
            lines.append(f"First near tie: {self.first_near_tie.place}.")
        lines += [f"Note: {note}" for note in self.notes]
        lines.append(f"FAILED. First fault: {self.first_fault.place}." if self.first_fault else "PASSED")
        return "\n".join(lines)


def _finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in items}
