"""What the driver's side and the workers' side share: `messages`, a pipeline's parts of them in `plans`, the options
that the controller decides by in `policy`, and what a worker is started with in `worker_config`.
"""
