"""The coordinator's board, over which bulletins travel. It can withhold them, and forge none."""
