"""Readings from an ordinary LightningModule: hooks, extra passes, the kind of its loss, and full data."""
