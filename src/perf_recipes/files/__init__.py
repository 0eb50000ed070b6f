"""Reading the files that users give, however they were saved and within limits, and replacing a file whole."""
