"""Zone alarms and faults as events, and the writers that deliver them."""
