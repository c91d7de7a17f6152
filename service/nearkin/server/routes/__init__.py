"""The HTTP routes, which parse a request, call the gallery and format the response."""
