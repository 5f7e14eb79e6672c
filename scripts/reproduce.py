"""The same as the installed `sgdstudy-reproduce`."""

from sgdstudy.cli.reproduce import main

if __name__ == "__main__":
    main()
