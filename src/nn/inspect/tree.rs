//! A module as indented text.

use crate::DType;
use crate::nn::derived::{Member, MemberRef, Named};

pub(in crate::nn) fn describe(member: MemberRef<'_>) -> String {
    let (title, members) = match member {
        Member::Nothing => return String::new(),
        Member::Setting(value) => return format!("{value:?}"),
        Member::Tensor { tensor, .. } if tensor.dtype() == DType::F32 => {
            return format!("{:?}", tensor.sizes());
        }
        Member::Tensor { tensor, .. } => return format!("{:?} {}", tensor.sizes(), tensor.dtype()),
        Member::List(members) if members.iter().all(|(_, member)| is_value(member)) => {
            return format!(
                "[{}]",
                Vec::from_iter(members.into_iter().map(|(_, value)| describe(value))).join(", ")
            );
        }
        Member::List(members) => ("ModuleList", members),
        Member::Module(module) => (module.title(), module.members()),
    };
    let (mut values, mut children) = (Vec::new(), Vec::new());
    for (name, member) in unflattened(members) {
        let name = name.escape_debug().to_string();
        match member {
            Member::Nothing => {}
            _ if is_value(&member) && name.is_empty() => values.push(describe(member)),
            _ if is_value(&member) => values.push(format!("{name}={}", describe(member))),
            _ => children.push((name, describe(member))),
        }
    }
    if children.is_empty() {
        return format!("{title}({})", values.join(", "));
    }
    let mut lines = Vec::from_iter((!values.is_empty()).then(|| values.join(", ")));
    let is_numbered = |name: &str| name.parse::<usize>().is_ok();
    for run in children
        .chunk_by(|(a, first), (b, second)| is_numbered(a) && is_numbered(b) && first == second)
    {
        lines.push(match run {
            [(first, text), .., (last, _)] => format!("({first}-{last}): {} x {text}", run.len()),
            _ => format!("({}): {}", run[0].0, run[0].1),
        });
    }
    format!("{title}(\n  {}\n)", lines.join("\n").replace('\n', "\n  "))
}

fn is_value(member: &MemberRef<'_>) -> bool {
    match member {
        Member::Module(_) => false,
        Member::List(members) => members.iter().all(|(_, member)| is_value(member)),
        _ => true,
    }
}

/// Replaces each flattened member with its own members.
fn unflattened(members: Named<MemberRef<'_>>) -> Named<MemberRef<'_>> {
    let open = |(name, member): (std::borrow::Cow<'static, str>, _)| match member {
        Member::Module::<_, &dyn crate::nn::Module>(module) if name.is_empty() => {
            unflattened(module.members())
        }
        Member::List(members) if name.is_empty() => members,
        _ => vec![(name, member)],
    };
    members.into_iter().flat_map(open).collect()
}
