"""Tables with a row for each box, or a list of boxes in a cell."""
