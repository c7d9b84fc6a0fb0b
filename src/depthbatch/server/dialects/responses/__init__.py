"""OpenAI's Responses, without what is stored: that is in `server/responses/`."""
