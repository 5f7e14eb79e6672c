"""The Hydra configuration, installed as `sgdstudy.conf`."""
