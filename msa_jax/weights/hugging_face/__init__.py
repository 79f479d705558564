"""Checkpoints as Transformers writes them: `config.json`, and safetensors in one file or in shards."""
