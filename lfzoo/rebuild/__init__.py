"""The recipes that train the weights in the wheel."""
