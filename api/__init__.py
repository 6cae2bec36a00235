"""The two web applications, and the code that they share."""
