"""Checkpoints with drafts, and each draft's forward pass written out plainly: no cache, no pages, no batch."""

import json

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from tests.helpers.checkpoints import load_torch, write_m3

NARROW = {"block_size": 8, "top_k": 3, "hidden_size": 32, "num_local_experts": 4}
WIDTH, VOCAB, HEAD = 32, 256, 16


def rms(x, gain):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


class Target:
    """A two-layer M3 in the released layout, with MTP modules whose layers Transformers also runs."""

    def __init__(self, folder, modules=2, **changes):
        settings, rng = NARROW | changes, np.random.default_rng(0)
        width = settings["hidden_size"]
        self.folder = write_m3(folder / "target", sparse=(0, 1), moe=(0, 1), num_mtp_modules=modules, **settings)
        self.torch, self.modules = load_torch(self.folder), []
        tensors = load_file(self.folder / "model.safetensors")
        self.embed = tensors["language_model.model.embed_tokens.weight"]
        self.head = tensors["language_model.lm_head.weight"]
        for m in range(modules):
            donor = write_m3(folder / f"donor{m}", seed=m + 1, sparse=(1,), moe=(1,), **settings)
            own = {name: rng.normal(0, 0.3, width) for name in ("enorm", "hnorm", "final_layernorm")}
            own["eh_proj"] = rng.normal(0, (2 * width) ** -0.5, (width, 2 * width))
            self.modules.append((own, load_torch(donor).get_decoder()))
            prefix = f"language_model.model.mtp.layers.{m}."
            tensors |= {f"{prefix}{name}.weight": value.astype(np.float32) for name, value in own.items()}
            for name, value in load_file(donor / "model.safetensors").items():
                if name.startswith("language_model.model.layers.0."):
                    tensors[name.replace("language_model.model.layers.0.", f"{prefix}transformer_layer.")] = value
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})

    def streams(self, tokens):
        """What enters each layer and then the final norm, and what leaves that."""
        return _run(self.torch.get_decoder(), input_ids=torch.tensor([tokens]))

    def mtp_drafts(self, tokens, count):
        tokens, length = list(tokens), len(tokens) - 1
        hidden = self.streams(tokens[:-1])[1]
        for depth in range(count):
            own, decoder = self.modules[depth % len(self.modules)]
            embedding = self.embed[tokens[depth + 1 :]] * (np.arange(length) > 0)[:, None]
            both = np.hstack([rms(embedding, 1 + own["enorm"]), rms(hidden, 1 + own["hnorm"])])
            hidden = _run(decoder, inputs_embeds=torch.tensor(both @ own["eh_proj"].T).float()[None])[0][-1]
            tokens.append(int((self.head @ rms(hidden[-1], 1 + own["final_layernorm"])).argmax()))
        return tokens[-count:]


@torch.no_grad()
def _run(decoder, **inputs):
    streams = []
    hooks = [
        part.register_forward_pre_hook(lambda _, args: streams.append(args[0][0].double().numpy()))
        for part in [*decoder.layers, decoder.norm]
    ]
    out = decoder(**inputs, use_cache=False).last_hidden_state[0].double().numpy()
    for hook in hooks:
        hook.remove()
    return streams, out


class Eagle:
    """An EAGLE3 checkpoint: like the published M3 drafts, or of the older kind with `d2t`, `midlayer` and no norms."""

    def __init__(self, folder, target, kv_heads, older=False, **changes):
        self.folder, self.target, self.older, self.kv_heads = folder, target, older, kv_heads
        rng, vocab, self.taps = np.random.default_rng(1), 100 if older else VOCAB, [1, 2, 0]
        matrices = {
            "fc": (WIDTH, 3 * WIDTH),
            "lm_head": (vocab, WIDTH),
            "layers.0.self_attn.q_proj": (4 * HEAD, 2 * WIDTH),
            "layers.0.self_attn.k_proj": (kv_heads * HEAD, 2 * WIDTH),
            "layers.0.self_attn.v_proj": (kv_heads * HEAD, 2 * WIDTH),
            "layers.0.self_attn.o_proj": (WIDTH, 4 * HEAD),
            "layers.0.mlp.gate_proj": (48, WIDTH),
            "layers.0.mlp.up_proj": (48, WIDTH),
            "layers.0.mlp.down_proj": (WIDTH, 48),
        }
        norms = ["norm", *(f"layers.0.{n}" for n in ("input_layernorm", "hidden_norm", "post_attention_layernorm"))]
        self.w = {name: rng.normal(0, 1.5 * shape[1] ** -0.5, shape) for name, shape in matrices.items()}
        self.w |= {name: rng.normal(1, 0.3, WIDTH) for name in norms + [f"fc_norm.{i}" for i in range(3 * (not older))]}
        self.ids = np.sort(rng.permutation(VOCAB)[:vocab])
        tensors = {f"{name}.weight": value.astype(np.float32) for name, value in self.w.items()}
        if older:
            tensors = {name.replace("layers.0.", "midlayer."): value for name, value in tensors.items()}
            tensors |= {"d2t": self.ids - np.arange(vocab), "t2d": np.isin(np.arange(VOCAB), self.ids)}
        else:
            tensors["embed_tokens.weight"] = target.embed
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": WIDTH,
            "intermediate_size": 48,
            "num_attention_heads": 4,
            "num_key_value_heads": kv_heads,
            "head_dim": HEAD,
            "rope_theta": 5000000,
            "max_position_embeddings": 1048576,
            "vocab_size": VOCAB,
            "draft_vocab_size": vocab,
            "eagle_aux_hidden_state_layer_ids": self.taps,
        } | ({} if older else {"fc_norm": True, "norm_output": True})
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config | changes))

    def drafts(self, tokens, count):
        w, streams = self.w, self.target.streams(tokens[:-1])[0]
        taps = [streams[t] if self.older else rms(streams[t], w[f"fc_norm.{i}"]) for i, t in enumerate(self.taps)]
        features, tokens = np.hstack(taps) @ w["fc"].T, list(tokens[1:])
        for _ in range(count):
            embedding = rms(self.target.embed[tokens], w["layers.0.input_layernorm"])
            u = features[-1] + self._attend(np.hstack([embedding, rms(features, w["layers.0.hidden_norm"])]))
            n = rms(u, w["layers.0.post_attention_layernorm"])
            gate, up = w["layers.0.mlp.gate_proj"] @ n, w["layers.0.mlp.up_proj"] @ n
            v = u + w["layers.0.mlp.down_proj"] @ (gate / (1 + np.exp(-gate)) * up)
            tokens.append(int(self.ids[(w["lm_head"] @ rms(v, w["norm"])).argmax()]))
            features = np.vstack([features, v if self.older else rms(v, w["norm"])])
        return tokens[-count:]

    def _attend(self, x):
        """The last row's attention output."""
        q, k, v = ((x @ self.w[f"layers.0.self_attn.{n}_proj"].T).reshape(len(x), -1, HEAD) for n in "qkv")
        turn = np.exp(1j * np.arange(len(x))[:, None, None] * 5e6 ** (-np.arange(HEAD // 2) / (HEAD // 2)))
        q, k = ((y[..., : HEAD // 2] + 1j * y[..., HEAD // 2 :]) * turn for y in (q, k))
        heads = []
        for head in range(4):
            group = head * self.kv_heads // 4
            weights = np.exp((k[:, group] @ q[-1, head].conj()).real / np.sqrt(HEAD))
            heads.append(weights @ v[:, group] / weights.sum())
        return self.w["layers.0.self_attn.o_proj"] @ np.concatenate(heads)


def ngram_drafts(tokens, count, min_match=2, max_match=4):
    for length in range(max_match, min_match - 1, -1):
        for end in reversed(range(length, len(tokens))):
            if tokens[end - length : end] == tokens[-length:]:
                extended = list(tokens)
                for i in range(count):
                    extended.append(extended[end + i])
                return extended[-count:]
    return [-1] * count
