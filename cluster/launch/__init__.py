"""Starting, describing and stopping the nodes of a lasting cluster."""
