"""Model-written English and German sentences, for tiny tokenizers and data files."""

PAIRS = [
    ("Good morning.", "Guten Morgen."),
    ("The house is small.", "Das Haus ist klein."),
    ("A dog runs across the street.", "Ein Hund läuft über die Straße."),
    ("Where is the station?", "Wo ist der Bahnhof?"),
    ("Two children play in the garden.", "Zwei Kinder spielen im Garten."),
    ("I would like a coffee, please.", "Ich möchte bitte einen Kaffee."),
    ("The woman reads a book.", "Die Frau liest ein Buch."),
    ("Thank you very much!", "Vielen Dank!"),
    ("A man is riding a red bicycle.", "Ein Mann fährt ein rotes Fahrrad."),
    ("The weather is nice today.", "Das Wetter ist heute schön."),
    ("We are going to the market.", "Wir gehen zum Markt."),
    ("The cat sleeps on the green sofa.", "Die Katze schläft auf dem grünen Sofa."),
    ("My brother works in the city.", "Mein Bruder arbeitet in der Stadt."),
    ("The water is cold.", "Das Wasser ist kalt."),
    ("She opens the window.", "Sie öffnet das Fenster."),
    ("The train leaves at 9 o'clock.", "Der Zug fährt um 9 Uhr ab."),
]
SENTENCES = [text for pair in PAIRS for text in pair]
