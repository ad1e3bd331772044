"""One file a layer. None imports another; `default_layers` in `agent.py` puts them in order."""
