"""Running a network once, to learn its structure and to see its values."""
