"""One file a family: its keys, its layers and its `config.json`. Every file here is loaded, so none is listed."""
