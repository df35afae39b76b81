"""The entry point of the `genk8s` command."""

from genk8s_trainers.utils.process import apply_environment_defaults, exit_without_collecting


def main() -> None:
    apply_environment_defaults()
    exit_without_collecting()
    # The commands are imported after the restart, which would otherwise do that twice.
    from genk8s.main import run_command

    run_command()


if __name__ == "__main__":
    main()
