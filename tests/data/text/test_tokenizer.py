"""The trained tokenizer can spell any text."""

from purestep.data.text.tokenizer import END, Tokenizer, train_tokenizer


def test_the_tokenizer_gives_back_unseen_text_and_keeps_the_end_token():
    tokenizer = Tokenizer(train_tokenizer(["a red circle", "a blue square"], 300))
    text = "a naïve 小狗 😀 <mask>"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode(text, max_length=4)[3:] == [END]
