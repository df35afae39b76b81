"""The entry point of the `genk8s` command."""

from genk8s_trainers.utils.process import exit_without_collecting, restart_with_fixed_hashes


def main() -> None:
    restart_with_fixed_hashes()
    exit_without_collecting()
    # The commands are imported after the restart, which would otherwise do that twice.
    from genk8s.main import run_command

    run_command()


if __name__ == "__main__":
    main()
