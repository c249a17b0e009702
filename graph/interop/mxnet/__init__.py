"""Reading MXNet's symbols and parameters, without MXNet."""
