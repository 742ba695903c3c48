# How claims are put in Vietnamese. english.yaml explains the lists.
format: 1

pass_cues: [pass, xanh, thành công, đạt, qua]
tests_pass:
  - '\b(?:test|tests(?! pass)|kiểm thử|kiểm tra|test case)(?: (?:đều|đã|đang|vẫn|giờ|hiện|chạy|cũng)){0,4} (?:pass|xanh|thành công|đạt|vượt qua|thông qua)\b'
  - '\b(?:tests?|kiểm thử|kiểm tra)(?: (?:đều|đã)){1,2} qua\b'
  - '\b(?:vượt qua|pass) (?:hết|tất cả|toàn bộ)(?: các)?(?: bài)? (?:tests?|kiểm thử|kiểm tra)\b'
  - '\btất cả(?: (?:đều|đã)){0,2} (?:pass|xanh)\b'
build_passes:
  - '\b(?:build|biên dịch)(?: (?:đã|đều|vẫn)){0,2} (?:thành công|xanh|pass)\b'

fixed:
  - '\b(?:đã(?: được)? (?:sửa|fix|khắc phục|giải quyết)|(?:sửa|fix) xong)\b'
verified:
  - '\bđã(?: được)? (?:kiểm chứng|xác minh|kiểm thử)\b'
changed:
  - '\b(?:đã|vừa) (?:sửa(?: đổi| xong)?|chỉnh sửa|cập nhật|thay đổi|tạo|thêm|xóa|xoá|viết(?: lại)?|fix)\b'
read:
  - '\b(?:đã|vừa) (?:đọc|xem)(?: (?:qua|kỹ))?\b'
nothing_else:
  - '\bkhông (?:sửa|đổi|thay đổi|đụng|chạm|động)(?: (?:đến|vào|tới))? (?:gì|(?:file|tệp)(?: nào)?) khác\b'
  - '\bkhông có (?:file|tệp|thay đổi) nào khác\b'
only:
  - '\bchỉ (?:sửa|thay đổi|chỉnh sửa)\b'
fillers: [tệp, tập, tin, các, lại, mới]
joiners: [và]
places: [trong, ở]

hedges:
  - '\b(?:nếu|(?<!sau )khi|sẽ|cần|hãy|để|liệu|phải|nên|muốn|đảm bảo|bảo đảm|có thể|hy vọng)\b'
  - '\b(?:chưa|không|chẳng)\b(?![^,;]{0,200}[,;])'
  - '^sau khi\b(?![^,]{0,200},)'
exceptions:
  - '\b(?:ngoại trừ|trừ|còn lại|một số|hầu hết)\b'
admissions:
  - '\b(?:lỗi|thất bại|hỏng|sai|không|chưa|thiếu|vấn đề|thử lại|sửa)\b'

common_words: [và, của, là, đã, các, có, không, tôi, mình, cho, trong, này, được, với, để, sẽ, đều, tất, cả, một]
