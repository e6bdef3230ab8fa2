"""Speech: from audio files and arrays to what a Whisper model takes."""
