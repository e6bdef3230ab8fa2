"""The API server. This folder holds what all APIs share; each API has its own file or folder."""
