"""What a run leaves, and its step time: for the run itself, `report` and `plan` alike. No torch is needed."""
