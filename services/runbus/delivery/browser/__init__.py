"""The browser client, the chat widget and the playground, served as they stand in this folder."""
