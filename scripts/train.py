"""The same as the installed `sgdstudy-train`."""

from sgdstudy.cli.train import main

if __name__ == "__main__":
    main()
