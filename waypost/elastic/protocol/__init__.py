"""What the driver and the workers share: `messages`, a pipeline's parts of them in `plans`, and the `config`."""
