"""verl's FSDP checkpoints: a `torch.save` of the model, the optimizer and the scheduler from each rank."""
