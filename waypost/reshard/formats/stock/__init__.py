"""The folders that the Trainer and Accelerate save by themselves, and the ways out of a waypost run.

`reader` reads such a folder with `folder`, `optimizers`, `trainer_groups` and `generators`. `trainer` and `accelerate`
write one, and share `layouts` and `training`. `pretrained` opens the config, tokenizer and settings of a run.
"""
