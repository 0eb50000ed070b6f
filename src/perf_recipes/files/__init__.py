"""Reading the files that users give: text however it was saved, and YAML and JSON within limits."""
