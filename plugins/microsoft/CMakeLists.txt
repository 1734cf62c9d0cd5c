first_party_pack()
