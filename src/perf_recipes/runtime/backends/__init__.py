"""What differs between kernel libraries. The loop is the same for all of them."""
