"""Import model outputs that other tools recorded: tables, hidden states and logs."""
