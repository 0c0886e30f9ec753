"""Trading calendars, their 5-minute bar grid, and the built-in announcement schedule."""
