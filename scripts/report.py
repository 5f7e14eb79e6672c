"""The same as the installed `sgdstudy-report`."""

from sgdstudy.cli.report import main

if __name__ == "__main__":
    main()
