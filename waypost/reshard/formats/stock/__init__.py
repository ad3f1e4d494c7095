"""The ways out of a waypost run: the files that transformers, peft, the Trainer and Accelerate would have saved.

`pretrained` opens the config, tokenizer and settings that the run has stored, and `merging` merges its adapters.
The `adapter_*` modules read an adapter's folder, and work out from its config what a run would have stored.
`peft`, `trainer` and `accelerate` are writers. The last two share `layouts` and `training`.
"""
