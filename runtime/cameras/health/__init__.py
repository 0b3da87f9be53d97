"""Reading live cameras, detecting their faults and reconnecting."""
