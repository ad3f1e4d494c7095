"""Kill, freeze, drain and add the workers and nodes of an elastic job, and kill its controller."""

from scripts.soaks.jobs import churning, command


def main(arguments):
    parser = churning.parser_for("elastic", __doc__, faults=1000)
    parser.add_argument("--mode", choices=("loop", "sharded", "restart"), default="loop")
    return command.run(parser, arguments, _soak)


def _soak(options, folder):
    if options.mode == "restart":
        return churning.soak(options, folder, "Restart", mode="restart")
    if options.mode == "sharded":
        return churning.soak(options, folder, "Sharded", deterministic=True, save_every=10, replica_size=2)
    return churning.soak(options, folder, "Loop", deterministic=True, save_every=10)
