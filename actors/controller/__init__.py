"""The controller: one actor for each fleet, which holds what the fleet should be and brings it there."""
