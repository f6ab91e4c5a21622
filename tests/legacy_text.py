"""Class names in many languages, and seeded tables of them, to be saved in legacy encodings."""

import random

WESTERN = {
    "French": (
        "café, bœuf, crème brûlée, château, élève, forêt, maïs, garçon, Île, été, pêche, à jeter"
    ),
    "German": "Käse, Vögel, Straße, Äpfel, grün, Öl, Übung, weiß, Größe, Bär, Fuß, süß, Löwe",
    "Spanish": "niño, pájaro, árbol, león, piña, ¿qué?, pingüino, maíz, Ñandú, ¡sí!, búho, 1º",
    "Portuguese": "cão, maçã, pão, coração, avô, três, limões, água, feijão, maçãs, é, ações",
    "Nordic": "blåbær, smørrebrød, älg, björn, ørn, Ål, kött, pöytä, þorskur, jää, sjö, ø, æði",
    "signs": (
        "5 €, €10, “good”, \u2018bad\u2019, dog\u2019s, 10 µm, 90°, 20 °C, "
        "m², ±1, a \u2013 b, ½, £5, Brand®, «oui», …"
    ),
}
OTHERS = {
    "gbk": (
        "猫, 狗, 鸟, 汽车, 飞机, 苹果, 香蕉, 正常, "
        "缺陷, 玫瑰, 向日葵, 可回收物, 厨余垃圾, 划痕, 水稻, 健康"
    ),
    "shift_jis": (
        "猫, 犬, 鳥, ねこ, いぬ, りんご, バナナ, 自動車, "
        "正常, 異常, 表, ソファ, 良品, ひまわり, 飛行機, 能"
    ),
    "big5": (
        "貓, 狗, 鳥, 汽車, 飛機, 蘋果, 香蕉, 正常, "
        "瑕疵, 玫瑰, 向日葵, 資源回收, 廚餘, 刮痕, 水稻, 健康"
    ),
    "euc_kr": (
        "고양이, 개, 새, 자동차, 비행기, 사과, 바나나, "
        "정상, 불량, 장미, 해바라기, 강아지, 김치, 사람"
    ),
    "cp1251": (
        "кошка, собака, птица, машина, самолёт, яблоко, "
        "Банан, норма, брак, Роза, кот, дом, белый гриб"
    ),
}
PLAIN = ["cat", "dog", "other", "rose", "car", "tree"]


def labels(words, rng):
    """Western labels come beside plain ones, so that a table may have one accent in all."""
    if words in WESTERN.values():
        return rng.sample(words.split(", "), rng.randint(1, 3)) + rng.sample(
            PLAIN, rng.randint(0, 3)
        )
    return rng.sample(words.split(", "), rng.randint(2, 5))


def table(words, seed):
    rng = random.Random(seed)
    names = labels(words, rng)
    comma, end = rng.choice(",;\t"), rng.choice(["\n", "\r\n"])
    file = rng.choice(["{}.jpg", "images/IMG_{:04}.png", "{:06}"])
    count = rng.choice([len(names), 8, 30])
    rows = [f"{file.format(n)}{comma}{names[n % len(names)]}" for n in range(count)]
    return end.join([f"file{comma}label", *rows, ""])


def paths(words, seed):
    names = labels(words, random.Random(seed))
    return [f"photos/{name}/{number}.jpg" for name in names for number in range(3)]
