"""A result that shows its summary in a notebook."""

from importlib import import_module


class Shown:
    def _repr_html_(self) -> str:
        return import_module("sgdstudy.report.notebook").as_html(self)  # Reading a result does not wait for Matplotlib.
