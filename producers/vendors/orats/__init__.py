"""Options data from ORATS: the API client, snapshot polls, row conversion and file export."""
