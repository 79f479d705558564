"""Runs Transformers a layer at a time, and records what enters and leaves each part."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from msa_jax.config.vision import write_vision_config
from msa_jax.parity.dump import Recording
from msa_jax.parity.excerpts import Excerpts
from msa_jax.parity.image import Picture
from msa_jax.progress import counted_layers
from msa_jax.weights.sources import Source, pin


def record(
    source: Source, tokens: np.ndarray, dtype: str, num_layers: int | None = None, picture: Picture | None = None
) -> Recording:
    """With a `picture`, `tokens` hold its placeholders."""
    try:
        import torch
    except ImportError as error:
        raise ValueError("parity needs PyTorch: install msa-jax with its `parity` extra") from error
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    excerpts = Excerpts(pin(source), dtype, num_layers, vision=picture is not None)

    def run(step: Callable[..., Any], model: Any, *inputs: Any) -> Any:
        with torch.inference_mode():
            return step(model.to(device), *inputs)

    stream, tower, rotary_dim = run(_embed, excerpts.ends(), tokens, picture)
    layers: list[dict[str, np.ndarray]] = []
    for number in counted_layers(excerpts.num_layers, "Transformers"):
        entering = layers[-1]["output"] if layers else _to_numpy(stream[0])
        stream, seen = run(_layer, excerpts.layer(number), stream)
        layers.append({"input": entering} | _on_disk(seen))
    logits = run(_head, excerpts.ends(), stream)
    torch.cuda.empty_cache()
    engine = f"Transformers {transformers.__version__}"
    return Recording(tokens, layers, logits, dtype, engine, rotary_dim, tower, decoded=bool(excerpts.decoded))


def _embed(model: Any, tokens: np.ndarray, picture: Picture | None) -> tuple[Any, list[np.ndarray], int]:
    """The stream that enters the first layer, the tower's values, and how many channels RoPE turns."""
    import torch

    decoder, streams = model.get_decoder(), []
    decoder.norm.register_forward_pre_hook(lambda _, args: streams.append(args[0]))
    inputs = {"input_ids": torch.tensor(tokens[None], device=model.device).long()}
    tower: list[np.ndarray] = []
    if picture is not None:
        inputs |= _image_inputs(picture).to(model.device)
        tower = _watch_tower(model.model)
    model.model(**inputs, use_cache=False)
    return streams[0], tower, 2 * len(decoder.rotary_emb.inv_freq)


def _layer(model: Any, stream: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """The stream that leaves the model's one layer, and the values inside that."""
    decoder, streams = model.get_decoder(), []
    decoder.norm.register_forward_pre_hook(lambda _, args: streams.append(args[0]))
    seen = _watch(decoder.layers[0])
    with _watch_rotated_heads(seen):
        decoder(inputs_embeds=stream, use_cache=False)
    return streams[0], seen


def _head(model: Any, stream: Any) -> np.ndarray:
    """Given `inputs_embeds`, Transformers 5.17 looks up the image token, which a small vocabulary lacks."""
    import torch

    model.get_decoder().norm.register_forward_pre_hook(lambda *_: (stream,))
    unused = torch.zeros(stream.shape[:2], dtype=torch.long, device=model.device)
    return _to_numpy(model(input_ids=unused, use_cache=False).logits[0])


def _on_disk(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The same arrays, mapped from a file that goes when they do. All of M3's would not fit in memory."""
    with tempfile.TemporaryFile() as file:
        offsets = {}
        for name, array in arrays.items():
            offsets[name] = file.tell()
            file.write(array.data)
        file.flush()
        mapped = np.memmap(file, mode="c")
    return {name: np.ndarray(x.shape, x.dtype, mapped, offsets[name]) for name, x in arrays.items()}


def _watch(layer: Any) -> dict[str, np.ndarray]:
    """A dictionary that the layer's next forward pass fills."""
    seen: dict[str, np.ndarray] = {}

    def keep(name: str, module: Any, pick: Callable[[Any, Any], Any]) -> None:
        module.register_forward_hook(lambda _, args, out: seen.update({name: _to_numpy(pick(args, out))}))

    by_head = (-1, layer.self_attn.head_dim)
    for name in "q_proj", "k_proj", "v_proj":
        keep(name, getattr(layer.self_attn, name), lambda _, out: out[0].unflatten(-1, by_head))
    keep("heads", layer.self_attn.o_proj, lambda args, _: args[0][0].unflatten(-1, by_head))
    keep("attention", layer.self_attn, lambda _, out: out[0][0])
    keep("middle", layer.post_attention_layernorm, lambda args, _: args[0][0])
    keep("mlp", layer.mlp, lambda _, out: out[0])
    keep("output", layer, lambda _, out: out[0])
    if indexer := getattr(layer.self_attn, "indexer", None):
        # Later versions of Transformers return the blocks together with their tokens.
        keep("blocks", indexer, lambda _, out: (out[0] if isinstance(out, tuple) else out)[0].transpose(0, 1))
    if router := getattr(layer.mlp, "gate", None):
        keep("experts", router, lambda _, out: out[2])
    return seen


def _image_inputs(picture: Picture) -> Any:
    import transformers

    processor = transformers.MiniMaxM3VLImageProcessor(**write_vision_config(picture.config)[1])
    pixels = picture.pixels.copy()  # PyTorch warns of an array that it cannot write to.
    return processor(pixels, do_resize=False, input_data_format="channels_last", return_tensors="pt")


def _watch_tower(model: Any) -> list[np.ndarray]:
    """A list that the next forward pass fills, as `Recording.tower`."""
    seen: list[np.ndarray] = []
    for module in model.vision_tower.pre_layrnorm, *model.vision_tower.layers, model.multi_modal_projector:
        module.register_forward_hook(lambda _, args, out: seen.append(_to_numpy(out.flatten(end_dim=-2))))
    return seen


def _watch_rotated_heads(seen: dict[str, np.ndarray]) -> Any:
    """No module returns q and k after RoPE, so this context takes them from the call of PyTorch's attention."""
    import torch

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
            if function is torch.nn.functional.scaled_dot_product_attention:
                q, k = (heads[0].transpose(0, 1) for heads in args[:2])
                copies = k.shape[1] // seen["k_proj"].shape[1]  # Transformers may repeat a group's key for each head.
                seen.update(q=_to_numpy(q), k=_to_numpy(k[:, ::copies]))
            return function(*args, **kwargs or {})

    return Watch()


def _to_numpy(tensor: Any) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor.int()).cpu().numpy().copy()
