"""A seeded test set for deduplication and decontamination: planted copies, and innocent texts that look like them.

Prose is words drawn at random from a small vocabulary, so unrelated texts have far more in common than real ones.
"""

import random
import textwrap
import unicodedata
from typing import NamedTuple


class Language(NamedTuple):
    """`stock` is a phrase that many texts have. It is under 8 words, though it may be over 13 characters."""

    words: str
    stock: str
    space: str = " "
    stop: str = "."


LANGUAGES = {
    "Latin": Language(
        "nước nhà người sông núi biển mưa gió trời đất cây lá hoa quả chợ đường sách bút mèo chó cá chim ăn uống ngủ "
        "đọc viết lớn nhỏ đẹp mới cũ nóng lạnh xanh đỏ",
        "câu nào sau đây là đúng",
    ),
    "Cyrillic": Language(
        "вода дом человек река гора море дождь ветер небо земля дерево ёлка цветок рынок дорога книга кошка собака "
        "рыба птица ест пьёт спит читает пишет большой малый новый старый тёплый синий красный сегодня завтра",
        "какое из следующих утверждений верно",
    ),
    "Greek": Language(
        "νερό σπίτι άνθρωπος ποτάμι βουνό θάλασσα βροχή άνεμος ουρανός γη δέντρο φύλλο αγορά δρόμος βιβλίο γάτα "
        "σκύλος ψάρι πουλί τρώει πίνει διαβάζει γράφει μεγάλος μικρός νέος παλιός ζεστός κρύος σήμερα αύριο",
        "ποια από τις παρακάτω είναι σωστή",
    ),
    "Arabic": Language(
        "ماء بيت إنسان نهر جبل بحر مطر ريح سماء أرض شجرة ورقة زهرة سوق طريق كتاب قلم قطة كلب سمكة طائر يأكل يشرب "
        "ينام يقرأ يكتب كبير صغير جديد قديم أزرق أحمر",
        "أي العبارات التالية صحيحة",
    ),
    "Devanagari": Language(
        "पानी घर आदमी नदी पहाड़ समुद्र बारिश हवा आकाश धरती पेड़ पत्ता फूल बाज़ार सड़क किताब कलम बिल्ली कुत्ता मछली "
        "पक्षी खाता पीता सोता पढ़ता लिखता बड़ा छोटा नया पुराना नीला लाल",
        "निम्न में से कौन सही है",
        stop="।",
    ),
    "Thai": Language(
        "น้ำดื่ม บ้านเรือน มนุษย์ แม่น้ำ ภูเขา ทะเล สายฝน พายุ ท้องฟ้า แผ่นดิน ต้นไม้ ใบไม้ ดอกไม้ ตลาด ถนน หนังสือ "
        "ปากกา แมว สุนัข ปลา อาหาร นอนหลับ อ่าน เขียน ใหญ่ เล็ก โรงเรียน เมือง อากาศ วันนี้ พรุ่งนี้ เดินทาง",
        "ข้อใดต่อไปนี้ถูกต้องที่สุด",
        "",
        " ",
    ),
    "Lao": Language(
        "ນ້ຳດື່ມ ເຮືອນ ມະນຸດ ແມ່ນ້ຳ ພູເຂົາ ທະເລ ຝົນຕົກ ພາຍຸ ທ້ອງຟ້າ ແຜ່ນດິນ ຕົ້ນໄມ້ ໃບໄມ້ ດອກໄມ້ ຕະຫຼາດ ຖະໜົນ ໜັງສື "
        "ປາກກາ ແມວ ອາຫານ ນອນ ອ່ານ ຂຽນ ໃຫຍ່ ນ້ອຍ ໂຮງຮຽນ ເມືອງ ອາກາດ ມື້ນີ້ ມື້ອື່ນ ເດີນທາງ",
        "ຂໍ້ໃດຕໍ່ໄປນີ້ຖືກຕ້ອງທີ່ສຸດ",
        "",
        " ",
    ),
    "Khmer": Language(
        "ទឹកដោះ ផ្ទះ មនុស្ស ទន្លេ ភ្នំ សមុទ្រ ភ្លៀង ខ្យល់ មេឃ ផែនដី ដើមឈើ ស្លឹក ផ្កា ផ្សារ ផ្លូវ សៀវភៅ ឆ្មា ឆ្កែ អាហារ "
        "ដេកលក់ អាន សរសេរ សាលារៀន ទីក្រុង អាកាស ថ្ងៃនេះ ស្អែក ដំណើរ ប្រទេស គ្រួសារ",
        "តើចម្លើយមួយណាត្រឹមត្រូវ",
        "",
        "។",
    ),
    "Myanmar": Language(
        "သောက်ရေ အိမ်ကြီး လူသား မြစ်ကြီး တောင်တန်း ပင်လယ် မိုးရေ ကောင်းကင် မြေကြီး သစ်ပင် သစ်ရွက် ပန်းပွင့် "
        "ဈေးဆိုင် လမ်းမ စာအုပ် ကြောင်လေး ခွေးလေး အစားအစာ အိပ်သည် ဖတ်သည် ရေးသည် စာသင်ကျောင်း မြို့တော် ရာသီဥတု "
        "ယနေ့ မနက်ဖြန် ခရီးသွား နိုင်ငံ မိသားစု",
        "အောက်ပါတို့မှမည်သည်မှန်သနည်း",
        "",
        "။",
    ),
    "Han": Language(
        "河流 房子 人们 高山 大海 下雨 天空 土地 树木 叶子 花朵 市场 道路 书本 小猫 小狗 金鱼 吃饭 喝水 睡觉 阅读 写字 "
        "巨大 微小 美丽 温暖 寒冷 蓝色 红色 今天 明天 学校",
        "下列各项说法中正确的一项是",
        "",
        "。",
    ),
    "Japanese": Language(
        "川が 家の 人々は 山から 海まで 雨で 空を 木の葉 花が 市場へ 道路 本を ねこ いぬが さかな 食べて 飲んで 眠る "
        "読んだ 書いた 大きな 小さな 美しい 温かい 青い 赤い 今日は 明日も 学校で パン テーブル",
        "を指定することができるようになります",
        "",
        "。",
    ),
    "Hangul": Language(
        "강물이 집에서 사람들 산으로 바다는 비가 하늘을 땅에서 나무가 잎사귀 꽃들이 시장에 도로를 책을 고양이 강아지 "
        "물고기 먹는다 마신다 잠잔다 읽는다 씁니다 커다란 자그만 예쁜 따뜻한 파란 빨간 오늘은 내일도 학교에",
        "다음 중에서 옳은 것을 모두 고르시오",
    ),
}
KINDS = (*LANGUAGES, "code", "maths")
_NAMES = "total count index left right width depth value limit offset price score step size rate delta".split()  # noqa: SIM905
_VERBS = ["Compute", "Evaluate", "Simplify", "Estimate", "Find"]


class Cases(NamedTuple):
    """Each of the `planted` texts copies or quotes one of the `originals`. None of the `innocent` does."""

    originals: list[str]
    planted: list[str]
    innocent: list[str]


def prose(language, chance, words):
    return language.space.join(chance.choices(language.words.split(), k=words))


def formula(chance, operands, terms):
    """Give a formula, and its look-alike with other operators."""
    chosen, signs = chance.choices(operands, k=terms), chance.choices(range(4), k=terms - 1)
    return tuple(
        " ".join(
            [chosen[0], *(f"{'+-*/'[(sign + shift) % 4]} {term}" for sign, term in zip(signs, chosen[1:], strict=True))]
        )
        for shift in (0, chance.randint(1, 3))
    )


def pair_of(kind, chance, size):
    """Give a text of about so many words, and an innocent one that is much like it."""
    if kind == "maths":
        verb, numbers = chance.choice(_VERBS), list(map(str, range(2, 1000)))
        return tuple(f"{verb} the value of {text}." for text in formula(chance, numbers, min(size, 12) - 4))
    if kind == "code":
        lines = [(chance.choice(_NAMES), formula(chance, _NAMES, 4)) for _ in range(size // 5 + 1)]
        return tuple("\n".join(f"    {name} = {both[side]}" for name, both in lines) for side in (0, 1))
    language = LANGUAGES[kind]
    return tuple(language.space.join([language.stock, prose(language, chance, size)]) + language.stop for _ in "ab")


def restyled(text, chance):
    """Change what makes no other text of it."""
    changes = [
        lambda: unicodedata.normalize("NFD", text),
        text.upper,
        lambda: text.replace("\n", "\r\n") + "  \n",
        lambda: textwrap.indent(text, "> ") if "\n" in text else f"“{text}”",
    ]
    return chance.choice(changes)()


def for_duplicates(kind, count):
    chance = random.Random(kind)
    originals, innocent = map(list, zip(*(pair_of(kind, chance, 120) for _ in range(count)), strict=True))
    planted = [restyled(text, chance) for text in originals]
    if kind in LANGUAGES:  # Half of the copies have a word more, and half of the innocent share their first half.
        for number in range(0, count, 2):
            text, half = originals[number], len(originals[number]) // 2
            planted[number] = f"{text[:half]} {prose(LANGUAGES[kind], chance, 1)} {text[half:]}"
            innocent[number] = text[:half] + innocent[number][half:]
    return Cases(originals, planted, innocent)


def for_benchmarks(kind, count):
    """Half of the items follow one instruction. The innocent have that too, and a run of numbers that an item has."""
    chance = random.Random(kind)
    language = LANGUAGES.get(kind, LANGUAGES["Latin"])
    instruction, numbers = prose(language, chance, 20) + language.stop, " ".join(map(str, range(1, 32)))
    items, planted, innocent = [], [], []
    for number in range(count):
        item, like = pair_of(kind, chance, chance.randint(9, 30))
        if number % 2:
            item, like = f"{instruction}\n{item}", f"{instruction}\n{like}"
        if number % 40 == 0:
            item = f"{item}\n{numbers}"
        before, after = prose(language, chance, 15), prose(language, chance, 15)
        items.append(item)
        planted.append(f"{before}\n{restyled(item, chance) if number % 4 < 2 else item}\n{after}")
        innocent.append(f"{before}\n{like}\n{after}\n{numbers}")
    return Cases(items, planted, innocent)


def chats(count):
    """Short chats in all the languages, under one long system prompt. A copy has another, or one more word."""
    chance, languages = random.Random(0), list(LANGUAGES.values())
    shared, another = (prose(languages[0], chance, 400) for _ in "ab")

    def chat(*texts):
        return [
            {"role": role, "content": text} for role, text in zip(("system", "user", "assistant"), texts, strict=True)
        ]

    cases = Cases([], [], [])
    for number in range(count):
        asked, answered, other = (prose(languages[number % len(languages)], chance, 20) for _ in "abc")
        cases.originals.append(chat(shared, asked, answered))
        cases.planted.append(chat(another, asked, answered) if number % 2 else chat(shared, asked, f"{answered} OK"))
        cases.innocent.append(chat(shared, other, answered) if number % 2 else chat(shared, asked, other))
    return cases
