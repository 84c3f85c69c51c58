"""`trials`: preview or save a task's trials."""
