"""Images that are labelled by the folders they lie in."""
