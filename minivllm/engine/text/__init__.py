"""Between text and token ids: chat templates, tokenizing, parsing of replies, and grammars."""
