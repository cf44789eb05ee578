"""What a change to a scenario would buy, with the plan searched again for each change."""
