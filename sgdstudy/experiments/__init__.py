"""One named claim each. An experiment is a function from a `Lab` and its settings to an `Outcome`."""
