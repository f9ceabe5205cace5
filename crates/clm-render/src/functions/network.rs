//! Addresses, ports and CIDR blocks.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use gotemplate::{Value, exactly};
use ipnet::{IpNet, Ipv4Net};

use super::{Function, Outcome, one_text};
use crate::records::GoStruct;

pub fn find(name: &str) -> Option<Function> {
    Some(match name {
        "splitHostPort" => split_host_port,
        "extractEndpointHosts" => {
            |args| Ok(Value::list(one_text(args)?.split(',').map(host).collect::<Result<BTreeSet<_>, _>>()?))
        }
        "portRanges" => |args| each(args, port_range),
        "sgIngressRanges" => |args| each(args, ingress_range),
        "stupsNATSubnets" => nat_subnets,
        "nthAddressFromCIDR" => nth_address,
        "nodeCIDRMaxNodesPodCIDR" => |args| {
            let [pod, node, reserved] = exactly(args)?;
            most_nodes(pod.as_int()?, node, reserved)
        },
        "nodeCIDRMaxNodes" => |args| exactly(args).and_then(|[node, reserved]| most_nodes(16, node, reserved)),
        "nodeCIDRMaxPods" => |args| {
            let [node, extra] = exactly(args)?;
            Ok(extra.as_int()?.saturating_add(1 << (31 - node_mask(node)?)).min(110).into())
        },
        _ => return None,
    })
}

fn each(args: &[Value], read: fn(&str) -> Outcome) -> Outcome {
    Ok(Value::list(one_text(args)?.split(',').map(read).collect::<Result<Vec<_>, _>>()?))
}

fn split_host_port(args: &[Value]) -> Outcome {
    let (host, port) = one_text(args)?.rsplit_once(':').ok_or("the address has no port")?;
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    let bare = bracketed.unwrap_or(host);
    if bracketed.is_none() && host.contains(':') || [bare, port].iter().any(|part| part.contains(['[', ']'])) {
        return Err("expected host:port, with an IPv6 host in brackets".into());
    }
    Ok(GoStruct::value("HostPort", [("Host", bare.into()), ("Port", port.into())]))
}

fn host(endpoint: &str) -> Result<&str, String> {
    let rest =
        if endpoint.starts_with("http") { endpoint.split_once("://").map_or("", |(_, rest)| rest) } else { endpoint };
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default().rsplit('@').next().unwrap_or_default();
    let (host, port) = match authority.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((host, port)) => (host, port.trim_start_matches(':')),
        None => authority.rsplit_once(':').unwrap_or((authority, "")),
    };
    let valid = port.bytes().all(|byte| byte.is_ascii_digit()) && !host.contains(char::is_whitespace);
    if valid { Ok(host) } else { Err("an endpoint is not a valid URL".into()) }
}

fn ports(from: &str, to: &str) -> Result<[(&'static str, Value); 2], String> {
    match (from.parse::<u16>(), to.parse::<u16>()) {
        (Ok(from), Ok(to)) if from <= to => {
            Ok([("FromPort", i64::from(from).into()), ("ToPort", i64::from(to).into())])
        }
        _ => Err(format!("{from}-{to} is not a range of ports")),
    }
}

fn port_range(text: &str) -> Outcome {
    let (from, to) = text.split_once('-').ok_or_else(|| format!("expected from-to, found {text:?}"))?;
    Ok(GoStruct::value("PortRange", ports(from, to)?))
}

fn ingress_range(text: &str) -> Outcome {
    let (protocol, cidr, range) = match text.split(':').collect::<Vec<_>>()[..] {
        [cidr, range] => ("tcp", cidr, range),
        [protocol @ ("tcp" | "udp"), cidr, range] => (protocol, cidr, range),
        _ => return Err(format!("expected [tcp:|udp:]cidr:port[-port], found {text:?}")),
    };
    let (from, to) = range.split_once('-').unwrap_or((range, range));
    let [from, to] = ports(from, to)?;
    Ok(GoStruct::value(
        "IngressRange",
        [("CIDR", ipv4(cidr)?.to_string().into()), from, to, ("Protocol", protocol.into())],
    ))
}

fn ipv4(cidr: &str) -> Result<Ipv4Net, String> {
    cidr.parse().map(|net: Ipv4Net| net.trunc()).map_err(|_| format!("{cidr:?} is not an IPv4 CIDR block"))
}

fn nat_subnets(args: &[Value]) -> Outcome {
    let net = ipv4(one_text(args)?)?;
    if !(1..=24).contains(&net.prefix_len()) {
        return Err(format!("{net} is not between /1 and /24"));
    }
    let second_quarter = net.network().to_bits() + (1 << (30 - net.prefix_len()));
    Ok(Value::list((0..3).map(|block| format!("{}/28", Ipv4Addr::from_bits(second_quarter + 16 * block)))))
}

fn nth_address(args: &[Value]) -> Outcome {
    let [cidr, offset] = exactly(args)?;
    let net: IpNet = cidr.as_str()?.parse().map_err(|_| "expected a CIDR block")?;
    let offset = offset.as_int()?.max(0);
    Ok(match net {
        IpNet::V4(net) => Ipv4Addr::from_bits(net.network().to_bits().wrapping_add(offset as u32)).to_string().into(),
        IpNet::V6(net) => Ipv6Addr::from_bits(net.network().to_bits().wrapping_add(offset as u128)).to_string().into(),
    })
}

fn node_mask(mask: &Value) -> Result<i64, String> {
    Some(mask.as_int()?).filter(|mask| (24..=28).contains(mask)).ok_or("a node's mask must be from 24 to 28".into())
}

fn most_nodes(pod_mask: i64, node: &Value, reserved: &Value) -> Outcome {
    if !(14..=16).contains(&pod_mask) {
        return Err("the pod network's mask must be from 14 to 16".into());
    }
    Ok((1i64 << (node_mask(node)? - pod_mask)).wrapping_sub(reserved.as_int()?).into())
}
