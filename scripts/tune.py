"""The same as the installed `sgdstudy-tune`."""

from sgdstudy.cli.tune import main

if __name__ == "__main__":
    main()
